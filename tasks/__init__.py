"""The six stages of the pipeline, a file each. stage.py makes a function a Prefect task.

tokenize → pack → fingerprint → ┌→ train-chunk → checkpoint-upload → evaluate ─┐
                                └──────────────── until done ←─────────────────┘
"""
