"""Analyses of pipelined loops. They return data and never touch the IR."""
