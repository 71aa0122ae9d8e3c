"""Decompositions: one module or package a method, arrays in and a named result out."""
