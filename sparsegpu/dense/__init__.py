"""Dense work around the sparse product: changes of layout, type and device."""
