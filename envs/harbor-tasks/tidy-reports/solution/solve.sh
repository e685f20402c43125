#!/bin/bash
mkdir /app/archive
mv /app/reports/report-2023-* /app/archive/
