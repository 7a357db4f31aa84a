/* The memory that CUDA's graphs allocate. The driver takes it when a graph is uploaded or launched. */
#pragma once
#include "gpus.h"

/* Notes an allocation in a stream capture, where it must fit now. Programs expect a refusal from the
 * allocation, and PyTorch aborts after one from the launch. */
bool capture_for_graph(size_t bytes);
/* Maps the graph's memory ahead of its launch, while that can still be refused. */
int admit_graph(void *graph, void *stream);
/* Passes on the result of a launch. */
int graph_launched(int result);
