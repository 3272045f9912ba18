# sandyard-bench-swerex: the benchmarks' image with SWE-ReX's server added. prepare.sh supplies the wheels.
FROM sandyard-python

# With no index, SWE-ReX's own attempt to install a missing server asks nobody either.
ENV PIP_NO_INDEX=1
COPY . /wheels
RUN python -m pip install --quiet --find-links /wheels swe-rex && rm -r /wheels
