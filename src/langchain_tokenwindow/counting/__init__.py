"""Counting tokens as the provider bills them."""

from langchain_tokenwindow.counting.calibration import calibrate
from langchain_tokenwindow.counting.counter import TokenCounter
from langchain_tokenwindow.counting.meter import Meter
from langchain_tokenwindow.counting.models import Limits
from langchain_tokenwindow.counting.overflow import Overflow, read_overflow

__all__ = ["Limits", "Meter", "Overflow", "TokenCounter", "calibrate", "read_overflow"]
