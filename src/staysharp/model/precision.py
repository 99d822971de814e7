"""Which number format the network computes in."""

import torch

PRECISIONS = {
    "auto": "bfloat16 where the hardware is fast at it; large activations are kept in it everywhere",
    "float32": "float32 throughout",
    "bfloat16": "bfloat16 even where it is emulated",
}


def fast_at_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bfloat16" or (precision == "auto" and fast_at_bfloat16(device))
