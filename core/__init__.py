"""The config schema, errors, and the records that the other layers share."""
