"""The check of two fields that are the ends of a range."""

from pydantic import AfterValidator, ValidationInfo


def not_below(lower: str) -> AfterValidator:
    """A validator for a range's upper end. `lower` names the other field, declared before it."""

    def check(high: float, info: ValidationInfo) -> float:
        if high < info.data.get(lower, high):
            raise ValueError(f"{high:g} is below {lower}, {info.data[lower]:g}. Swap them.")
        return high

    return AfterValidator(check)
