FROM debian:bookworm-slim
WORKDIR /app
COPY events.txt server.log
