/* The memory that graphs allocate. The driver takes it when a graph is uploaded or launched. */
#pragma once
#include "cards.h"

/* Notes an allocation that a graph will make. False if that can never fit. */
bool plan_for_graph(enum library, int device, size_t bytes);
/* Maps the graph's memory ahead of its launch, while that can still be refused. */
int admit_graph(enum library, void *graph, void *stream);
/* Passes on the result of a launch. */
int graph_launched(int result);
