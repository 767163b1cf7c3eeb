"""Cloudflare's Workers AI API: `/ai/run`, its batches, and its OpenAI routes."""
