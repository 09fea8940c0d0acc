"""The six stages of the pipeline, a file each, and what they share."""
