// out[token, feature] = x[token, :] . weight[feature, :] + bias[feature], with the weight read as it is stored.
#include "dots.c"
#include "panels.c"

#define MOST_DOT_TOKENS 9  // from there on, transposing the weights pays

int stoker_linear(const struct linear_args *args) {
    if (args->tokens > MOST_DOT_TOKENS) return multiply_by_panels(args);
    multiply_by_dots(args);
    return OK;
}
