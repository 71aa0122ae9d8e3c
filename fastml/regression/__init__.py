"""Regression methods: arrays in, a named result out."""
