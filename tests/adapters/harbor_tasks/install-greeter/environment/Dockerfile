FROM sandyard-python
ENV GREETING_FILE=greeting.txt
WORKDIR /app
