"""Counting tokens as the provider bills them."""
