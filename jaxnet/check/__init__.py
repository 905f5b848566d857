"""The gradient checker. docs/method.md explains how it reaches a verdict."""
