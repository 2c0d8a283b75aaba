class DataError(ValueError):
    """Data is missing or damaged. The message names the file and the cause."""
