from stoker_gateway.backend import RequestError


def refusal(param: str, code: str, cause: str) -> RequestError:
    return RequestError(400, f"The image at `{param}` {cause}.", code=code, param=param)
