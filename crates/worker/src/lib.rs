//! Starts the libtorch worker and talks to it.
