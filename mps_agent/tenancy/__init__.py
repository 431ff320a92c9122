"""Joins groups to pods: it follows tenants, enforces shares and gives GPU access."""
