"""Simic, the breeder: the outer loop, which runs many hosts and teaches Tamiyo from them."""
