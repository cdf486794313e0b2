package heartbeat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"time"
)

const (
	// recordSize is one sector, which storage writes whole or not at all.
	recordSize = 512
	version    = 1
)

// record is the content of a node's file: one line of JSON, padded, and then a
// line with the CRC-32 of the first.
type record struct {
	Version int    `json:"version"`
	Node    string `json:"node"`
	// Run differs at each start of a writer, so that no record ever repeats.
	Run        uint64 `json:"run"`
	Beat       uint64 `json:"beat"`
	IntervalMS int64  `json:"intervalMilliseconds"`
}

func (r record) interval() time.Duration { return time.Duration(r.IntervalMS) * time.Millisecond }

const bodySize = recordSize - len("\n01234567\n")

func (r record) encode() []byte {
	body, _ := json.Marshal(r) // numbers and a string cannot fail
	return seal(fmt.Appendf(nil, "%-*s", bodySize, body))
}

func seal(body []byte) []byte {
	return fmt.Appendf(bytes.Clone(body), "\n%08x\n", crc32.ChecksumIEEE(body))
}

// decode returns the record if it is whole, and that node's.
func decode(data []byte, node string) (record, error) {
	var r record
	switch {
	case len(data) != recordSize:
		return r, fmt.Errorf("the file is torn or no heartbeat: it is not %d bytes long", recordSize)
	case !bytes.Equal(seal(data[:bodySize]), data):
		return r, errors.New("the file is torn: its checksum is wrong")
	case json.Unmarshal(data[:bodySize], &r) != nil || r.Version != version:
		return r, fmt.Errorf("the file is not a heartbeat of version %d", version)
	case r.Node != node:
		return r, fmt.Errorf("the file is the heartbeat of another node, %q", r.Node)
	}
	return r, nil
}
