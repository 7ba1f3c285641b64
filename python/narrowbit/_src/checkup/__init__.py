"""`python -m narrowbit --test`: each route of a device, against the reference."""
