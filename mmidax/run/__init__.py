"""The run folder: who may write in it, what it holds, and what is said meanwhile."""
