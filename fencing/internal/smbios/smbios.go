// Package smbios compares machines' system UUIDs.
package smbios

import (
	"encoding/hex"
	"slices"
	"strings"
)

// placeholder is what many boards have until their maker sets a UUID.
const placeholder = "03000200040005000006000700080009"

// Known reports whether a UUID identifies a machine. SMBIOS writes "none" as all
// zeros or all ones.
func Known(uuid string) bool {
	digits := bare(uuid)
	return strings.Trim(digits, "0") != "" && strings.Trim(digits, "f") != "" && digits != placeholder && swap(digits) != placeholder
}

// Same reports whether two UUIDs identify one machine. Firmware disagrees on the
// byte order of the first three fields, so both orders match.
func Same(a, b string) bool {
	return Known(a) && (bare(a) == bare(b) || bare(a) == swap(bare(b)))
}

// Valid reports whether a text is a whole UUID that identifies a machine.
func Valid(uuid string) bool { return Known(uuid) && decode(bare(uuid)) != nil }

func bare(uuid string) string {
	return strings.NewReplacer("-", "", "{", "", "}", "").Replace(strings.ToLower(strings.TrimSpace(uuid)))
}

func decode(digits string) []byte {
	if raw, err := hex.DecodeString(digits); err == nil && len(raw) == 16 {
		return raw
	}
	return nil
}

func swap(digits string) string {
	raw := decode(digits)
	if raw == nil {
		return digits
	}
	slices.Reverse(raw[0:4])
	slices.Reverse(raw[4:6])
	slices.Reverse(raw[6:8])
	return hex.EncodeToString(raw)
}
