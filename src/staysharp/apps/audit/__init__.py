"""`staysharp audit`: which rows of a run to label, and what their labels tell."""
