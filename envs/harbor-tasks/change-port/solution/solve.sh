#!/bin/bash
sed -i '/^\[server\]/,$ s/^port = .*/port = 9090/' "$SHOP_HOME/settings.ini"
