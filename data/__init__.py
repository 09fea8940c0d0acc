"""From the user's files to batches. Knows neither torch nor Prefect.

`corpus` reads documents, `tokenizer` turns them into ids, and `dataset` stores, packs and serves those.
"""
