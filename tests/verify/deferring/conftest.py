from tests.verify.compiler.conftest import forget_graphs  # noqa: F401
