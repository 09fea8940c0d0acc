"""The networks that Milepost trains, and text generation.

`interface` defines `Network`, which is all that the rest of the code knows of a network. It has three subclasses: the
built-in Llama-family transformer, a wrapper around any causal model of transformers, and a user's own module.
"""
