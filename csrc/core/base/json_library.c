/* yyjson itself, whose source setup.py finds among the build's requirements. */
#include "base/json.h"

#include <yyjson.c> // NOLINT(bugprone-suspicious-include)
