// out[token, feature] = x[token, :] . weight[feature, :] + bias[feature], with the weight read as it is stored.
#include "dots.c"
#include "panels.c"

// With more tokens, transposing the weights pays.
static int64_t most_dot_tokens(const struct linear_args *args) {
    if (can_pair(args)) return DOT_TOKENS;
    return args->weight.scales ? 9 : 3 * DOT_TOKENS;
}

int stoker_linear(const struct linear_args *args) {
    if (args->tokens > most_dot_tokens(args)) return multiply_by_panels(args);
    multiply_by_dots(args);
    return OK;
}
