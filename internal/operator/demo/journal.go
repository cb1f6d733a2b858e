package demo

import (
	"encoding/json"
	"errors"
	"os"
	"slices"
)

// journal is the path of the file in which the receivers write down what they
// do. It owes nothing to the ledger, and survives a crash.
type journal string

type event string

const (
	arrived   event = "arrived"
	applied   event = "applied"
	replyLost event = "reply lost"
)

type entry struct {
	Event    event
	ID       string
	Amount   int64
	ChargeID string
}

func (j journal) write(e entry) error {
	file, err := os.OpenFile(string(j), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(e), file.Close())
}

// read returns the entries about some operations, by event.
func (j journal) read(ids ...string) (map[event][]entry, error) {
	file, err := os.Open(string(j))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	entries := map[event][]entry{}
	for decoder := json.NewDecoder(file); decoder.More(); {
		var e entry
		if err := decoder.Decode(&e); err != nil {
			return nil, err
		}
		if slices.Contains(ids, e.ID) {
			entries[e.Event] = append(entries[e.Event], e)
		}
	}
	return entries, nil
}
