"""Lets other frameworks use Sandyard. Each module needs its own extra, and uses only the public interface."""
