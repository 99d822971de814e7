"""Models, streams and metrics for what is not a softmax classifier: labels, zero-shot, masks and boxes."""
