"""Lists in messages."""

from collections.abc import Iterable


def format_list(
    items: Iterable[object], max_items: int | None = None, *, quote: bool = True, last: str = ", "
) -> str:
    """Join `items` with commas, and replace those past `max_items` by their count.

    Args:
        quote: format items with `repr` instead of `str`.
        last: the separator before the last item of a complete list, such as " and ".

    Example:
        >>> format_list("abcd", 2), format_list("abc", quote=False, last=" or ")
        ("'a', 'b' and 2 more", 'a, b or c')
    """
    items = list(items)
    texts = list(map(repr if quote else str, items[:max_items]))
    if omitted_count := len(items) - len(texts):
        return f"{', '.join(texts)} and {omitted_count:,} more"
    return last.join([", ".join(texts[:-1]), texts[-1]] if len(texts) > 1 else texts)
