FROM debian:bookworm-slim
ARG YEARS="2022 2023 2024"
WORKDIR /app/reports
RUN for year in $YEARS; do \
      for quarter in q1 q2; do echo "sales of $year $quarter" > "report-$year-$quarter.txt"; done; \
    done && \
    echo "not a report" > notes-2023.txt
WORKDIR /app
