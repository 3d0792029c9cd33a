"""A thin ctypes binding to cuDNN 9's backend API."""
