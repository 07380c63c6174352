"""The BitBLAS back end. BitBLAS itself is imported only by the process that builds an operator."""
