FROM sandyard-python
RUN useradd --create-home alice
USER alice
