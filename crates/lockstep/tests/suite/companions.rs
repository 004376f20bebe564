//! The files beside the graph: what is written, and how they are held to the source's.
