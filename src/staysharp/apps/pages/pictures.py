"""Pictures inside a page."""

import base64
import io

from PIL import Image


def jpeg(image: Image.Image, side: int) -> str:
    """In Base64, and at most `side` pixels wide and high. One that will be shown enlarged loses less."""
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=85 if max(small.size) == side else 95, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
