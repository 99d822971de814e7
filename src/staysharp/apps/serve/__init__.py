"""`staysharp serve`: one model for many streams, over HTTP."""
