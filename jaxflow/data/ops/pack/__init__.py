"""Packs documents into rows of one length: one rule, carried out on the device or on the host."""
