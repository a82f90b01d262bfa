"""Cross-validation, scores and the verdict, on arrays. It reads no dataset and writes no output."""
