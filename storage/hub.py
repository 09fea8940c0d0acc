"""Files from the Hugging Face Hub."""

from ..core.errors import BadInputError


def hub_file(repository: str, name: str) -> str | None:
    """The path of a cached copy, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return str(hf_hub_download(repository, name))
    except Exception as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if offline and getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # a mirror's plain 404, without the Hub's own error header
        if offline and try_to_load_from_cache(repository, name) is not None:
            return None  # the cache remembers that there is none
        if not offline and isinstance(error, errors.EntryNotFoundError):
            return None
        raise BadInputError(
            f"{repository} is not a path here, and Hugging Face did not supply it ({type(error).__name__}).",
            "Check the name and the network, and set HF_TOKEN if it is gated. A local folder works too.",
        ) from None
