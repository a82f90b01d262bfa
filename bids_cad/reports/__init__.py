"""Figures, HTML reports and terminal summaries, generated from the written outputs."""
