FROM debian:bookworm-slim
ENV SHOP_HOME=/etc/shop
WORKDIR $SHOP_HOME
COPY settings.ini .
