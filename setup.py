from setuptools import find_packages, setup

# The top-level recipes/ folder is installed inside the package, which pyproject.toml could say
# only by listing every other package too.
SHIPPED = "xlatrain.recipe.shipped"

setup(
    packages=[*find_packages(include=["xlatrain*"]), SHIPPED],
    package_dir={SHIPPED: "recipes"},
    package_data={"xlatrain": ["py.typed", "reporting/templates/*"], SHIPPED: ["*.yaml"]},
    # Else every folder of templates is taken for a package that was left out.
    include_package_data=False,
)
