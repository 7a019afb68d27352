"""Every source and verb, by every interface, beside the strongest alternative."""
