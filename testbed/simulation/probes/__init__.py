"""What watches a run as it goes: time series, rivals, demand and pcap files."""
