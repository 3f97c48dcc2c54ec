"""The budget, the fit and its report."""
