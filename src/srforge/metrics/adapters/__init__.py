def adapt(obj: object, **options: object) -> object:
    return obj
